"""Tokenizers, chat rendering and the endpoint client."""
