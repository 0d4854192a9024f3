#!/usr/bin/env bash
# Builds the image with no Docker engine, and runs the quick start in it as its own user and as one with no account.
# Needs root, buildah, mmdebstrap, Python 3.11 and about 25 GB of disk. It shows nothing about GPUs.
set -euo pipefail
cd "$(dirname "$0")/.."

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
export BUILDAH_ISOLATION=chroot
buildah() { command buildah --root "$scratch/storage" --runroot "$scratch/run" --storage-driver vfs "$@"; }

# Debian 12 with its own Python 3.11 stands in for the slim Python image.
mmdebstrap --variant=apt --include=python3-venv,python3-dev bookworm "$scratch/base.tar"
base=$(buildah from scratch)
buildah add --quiet "$base" "$scratch/base.tar" /
buildah commit --quiet --rm "$base" h3run-base

python3 -m pip download --quiet --no-deps --only-binary :all: -r docker/requirements.lock -d wheels
commit=$(git rev-parse HEAD)
buildah build --format docker --build-arg BASE=localhost/h3run-base --build-arg COMMIT="$commit" -t h3run .

container=$(buildah from h3run)
install -d -m 1777 "$scratch/work" "$scratch/cache"
inside() {
    local tmp # empty each time, as in a new container
    tmp=$(mktemp -d -p "$scratch") && chmod 1777 "$tmp"
    buildah run --env HF_HUB_OFFLINE=1 -v "$scratch/work:/work" -v "$scratch/cache:/cache" -v "$tmp:/tmp" "$@"
}
quick_start=(h3run generate /opt/h3run/examples/quickstart.json --model mini --overlay --out)

test "$(inside "$container" id -u)" = 1000
inside "$container" "${quick_start[@]}" own-user.mp4
inside --user 4321:4321 "$container" "${quick_start[@]}" any-user.mp4
for video in own-user any-user; do
    inside "$container" h3run verify "$video.mp4"
    inside "$container" h3run evaluate "$video.mp4" | grep "^verdict: pass"
    grep -q "\"commit\": \"$commit\"" "$scratch/work/$video.run.json"
done
inside "$container" h3run generate /opt/h3run/examples/quickstart.json --model mini --gpus 2 --out split.mp4
inside "$container" sh -ec 'h3run serve --model mini --port 0 >/dev/null &
    sleep 1 && if python /opt/h3run/health.py; then exit 1; fi
    timeout 120 sh -c "until python /opt/h3run/health.py; do sleep 1; done"
    kill $! && wait'
inside "$container" h3run doctor --model mini
inside --user 4321:4321 "$container" python -c \
    "import torch, fa3_fwd_interface; assert torch.compile(lambda x: x + 1)(torch.ones(2)).sum() == 4"
echo "The image works."
