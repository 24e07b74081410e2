"""The `VLLMDeployment` resource: its models, names, conditions and CRD."""

from glowplug_plugin import moved

moved.forward(__name__)
