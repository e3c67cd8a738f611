"""What the Trainer's classes and Fabric's have in common. It imports neither."""
