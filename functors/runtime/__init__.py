"""What each process needs. It knows nothing of trains."""
