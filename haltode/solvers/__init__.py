"""The forward pass: methods, step control, dense output, event location and the engines."""
