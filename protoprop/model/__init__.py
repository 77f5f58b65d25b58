"""This package assembles, stores and loads trained models, and predicts with them."""
