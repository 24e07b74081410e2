"""Joins the agents of a model that spans several nodes, so that the leader's warms and proves every rank."""
