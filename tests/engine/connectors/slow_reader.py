"""A KV connector that acts as a prefill pod's: it holds a request's blocks until they have been read.

A request is a prefill if its id says so. The blocks count as read once the file `read` exists.
"""

from pathlib import Path

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1, KVConnectorMetadata


class NoMetadata(KVConnectorMetadata):
    pass


def _nothing(*args, **kwargs):
    return None


class SlowReader(KVConnectorBase_V1):
    unread = frozenset()
    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = update_state_after_alloc = _nothing

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return NoMetadata()

    def request_finished(self, request, block_ids):
        # An engine whose connector has no opt-out must get no parameters from the warm-up.
        assert request.kv_transfer_params is None
        return "prefill" in request.request_id, None

    def get_finished(self, finished_req_ids):
        self.unread |= {each for each in finished_req_ids if "prefill" in each}
        if not Path("read").exists():
            return None, None
        read, self.unread = self.unread, frozenset()
        return set(read), None
