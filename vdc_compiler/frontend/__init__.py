"""From fx to the tensor graph. No other package knows fx."""
