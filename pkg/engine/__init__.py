"""Plans, jobs and the driver that runs them."""
