#!/bin/sh
# Installs whisper-tiny, and vLLM's audio decoders for either engine rig. Those stay in a folder of their
# own, which a test adds to PYTHONPATH, so that the rigs are also like an image without the audio extra.
set -eu
rig=$(dirname "$(readlink -f "$0")")
"$rig/../cpu/install.sh"
. "$rig/../env.sh"
begin_install "$rig/constraints.txt" "$rig/install.sh"

# What they depend on is in both rigs already.
pip_install --compile-bytecode --no-deps --target "$venv/packages" av soundfile
HF_HUB_DISABLE_PROGRESS_BARS=1 "$cache/cpu/venv/bin/python" - "$cache/models/whisper" <<'PYTHON'
import sys
from huggingface_hub import snapshot_download
snapshot_download("openai/whisper-tiny", local_dir=sys.argv[1], allow_patterns=["*.json", "*.txt", "model.safetensors"])
PYTHON
end_install
