"""From an experiment config to a trained model and a stream of records. No HTTP here."""
