"""A stand-in for a later release, in whatever service starts with this folder on its PYTHONPATH.

It treats fields that every release knows as new ones that need a feature. A service without it is then the older peer.
"""

from octavo_proto import features

features.NEEDS["engine.Sampling.min_p"] = "stand_in_for_requests"
features.NEEDS["steps.Capacity.max_draft_tokens"] = "stand_in_for_models"
