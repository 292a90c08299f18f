"""The models, data and measurements that the examples share. Each folder of examples links here."""
