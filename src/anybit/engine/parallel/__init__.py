"""One model, split over several processes."""
