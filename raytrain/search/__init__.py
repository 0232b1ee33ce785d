"""Finding a run's best average, by scoring many on its workers."""
