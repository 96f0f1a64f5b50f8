"""Other names for the modules of `rollick.experiments.config`."""
