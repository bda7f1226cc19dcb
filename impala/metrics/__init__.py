"""What a run reports about itself: logs, TensorBoard, trackers, the console, its health, and plots."""
