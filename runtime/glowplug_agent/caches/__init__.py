"""Moves compile caches between pods. The plugin packs and unpacks them."""
