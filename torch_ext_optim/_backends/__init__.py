"""The ways of running a batch's update. Each implements `base.Runner`."""
