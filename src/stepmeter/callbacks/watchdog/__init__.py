"""`Watchdog`: notices a hang, says where each rank is stuck, and can end the process."""
