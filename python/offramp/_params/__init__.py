"""One parameter's weights and gradient in the engine, and what those of a model share."""
