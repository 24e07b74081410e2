"""`glowplug status`: reads a cluster with the user's credentials, and shows each pod."""
