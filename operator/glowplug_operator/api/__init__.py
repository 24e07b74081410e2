"""The `VLLMDeployment` resource: its models, names, conditions and CRD."""
