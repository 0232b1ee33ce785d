"""The training loop. It knows nothing of Ray: it is handed a team of workers and a feed of batches."""
