"""The ways of running a batch's update. Each implements `interface.Runner`, and none imports another."""
