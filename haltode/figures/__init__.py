"""The dashboard's figures, drawn by Matplotlib for `haltode plot`."""
