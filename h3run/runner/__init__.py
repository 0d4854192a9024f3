"""From a plan to a video: conditioning, denoising, decoding and chaining."""
