"""A VLLMDeployment with several nodes, whose pods are named `NAME-GROUP` and `NAME-GROUP-NODE`."""

from tests.cluster.census import Census
from tests.cluster.workload import PATIENCE_SECONDS, Workload, until


class Groups(Workload):
    def named(self):
        return {pod["metadata"]["name"]: pod for pod in self.pods()}

    def uids(self):
        return {name: pod["metadata"]["uid"] for name, pod in self.named().items()}

    def agent_of(self, name):
        return self.cluster.agent_status(self.named()[name])

    def ranks(self, leader):
        """Each rank that the leader's agent knows, with its node."""
        return sorted((worker["rank"], worker["node"]) for worker in self.agent_of(leader)["workers"])

    def is_whole(self):
        replicas = self.spec.get("replicas", 1)
        leaders = [f"{self.name}-{group}" for group in range(replicas)]
        is_ready = self.condition("Ready").get("status") == "True"
        return is_ready and sorted(self.endpoints()) == leaders and len(self.pods()) == replicas * 2

    def wait_whole(self, without=(), seconds=PATIENCE_SECONDS):
        """Waits until every group serves, and no pod has one of these uids. Returns the pods' uids."""

        def reached():
            return not set(without) & set(self.uids().values()) and self.is_whole() and self.uids()

        return until(reached, f"the groups of {self.name} to serve", seconds, pause=1)


class LeaderCensus(Census):
    """Counts the leaders, since only they serve."""

    def _changes(self, workload):
        changes = super()._changes(workload)
        return [(pod, ready) for pod, ready in changes if pod.rpartition("-")[0] == workload.name]
