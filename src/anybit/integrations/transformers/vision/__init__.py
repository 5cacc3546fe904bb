"""A chat's images, through the model's own processor and tower, on either route."""
