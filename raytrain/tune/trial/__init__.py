"""What runs in a trial's own process and on its workers. Start reading at actor.py."""
