"""Decoding, caching and augmenting images, from their files to batches of pixels."""
