"""Making sure that a row's result does not depend on which rows share its call."""
