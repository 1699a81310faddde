#!/usr/bin/env bash
# Installs the programs that write demonstrations, for the long tests: each in an environment of its own under
# .venv/writers, since their pins conflict. They borrow torch, TensorFlow and whatever else fits from .venv.
set -euo pipefail
cd "$(dirname "$0")/.."

# install NAME "PACKAGES WITHOUT THEIR DEPENDENCIES" PACKAGE...
install() {
  local home=.venv/writers/$1 alone
  read -ra alone <<<"$2"
  [ "$(cat "$home/installed" 2>/dev/null)" != "$*" ] || return 0
  .venv/bin/python -m venv --clear --without-pip "$home"
  .venv/bin/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
    >"$("$home/bin/python" -c 'import site; print(site.getsitepackages()[0])')/borrowed.pth"
  local pip=("$home/bin/python" -m pip install --quiet --no-compile --no-warn-conflicts)
  "${pip[@]}" "${@:3}"
  "${pip[@]}" --no-deps "${alone[@]}"
  echo "$*" >"$home/installed"
}

common=("huggingface-hub<0.36" "av<16" "pandas<3" draccus==0.10.0 deepdiff jsonlines termcolor)
install lerobot-v2 lerobot==0.3.3 datasets==3.6.0 "${common[@]}"
install lerobot-v3 "lerobot==0.4.4 torchcodec" "datasets>=4,<5" pyserial "${common[@]}"
install tfds tensorflow-datasets tensorflow-datasets importlib-resources

# The newest lerobot, which opens the exports of flow policies. It needs Python 3.12, so it can borrow nothing.
home=.venv/writers/lerobot-flow wanted="lerobot[pi,smolvla]==0.7.1"
if ! command -v micromamba >/dev/null; then
  echo "micromamba is not installed, so the tests that need $wanted will be skipped." >&2
elif [ "$(cat "$home/installed" 2>/dev/null)" != "$wanted" ]; then
  micromamba create --quiet --yes --prefix "$PWD/$home" --channel conda-forge \
    python=3.12 pip pytorch-cpu "torchvision=*=cpu*"
  "$home/bin/python" -m pip install --quiet --no-compile "$wanted"
  echo "$wanted" >"$home/installed"
fi

# lerobot reads video with torchcodec, which needs FFmpeg's libraries. PyAV's wheel has them, under other names.
mkdir -p .venv/writers/ffmpeg
for library in "$PWD"/.venv/writers/lerobot-v3/lib/*/site-packages/av.libs/*; do
  name=${library##*/}
  ln -sf "$library" ".venv/writers/ffmpeg/$name"
  if [[ $name =~ ^(lib(av|sw)[a-z]+)-[0-9a-f]+(\.so\.[0-9]+) ]]; then
    ln -sf "$library" ".venv/writers/ffmpeg/${BASH_REMATCH[1]}${BASH_REMATCH[3]}"
  fi
done
