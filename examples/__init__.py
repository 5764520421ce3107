"""Models on pallasnorm. Run each as `python -m examples.<name>`."""
