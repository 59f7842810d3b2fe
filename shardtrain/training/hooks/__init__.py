"""What runs beside the loop: an average, the best weights, callbacks, and the check for ruin."""
