#!/bin/sh
# Unpacks Debian's arm64 Python and the wheels that the tests need into a folder. It needs no root.
set -eu
folder=$(realpath -m "$1")
mkdir -p "$folder/apt/lists/partial" "$folder/apt/archives/partial" "$folder/root"

apt_for_arm() {
  apt-get --quiet --quiet --option APT::Architecture=arm64 --option APT::Architectures=arm64 \
    --option Dir::Cache="$folder/apt" --option Dir::Cache::Archives=archives \
    --option Dir::State="$folder/apt" --option Dir::State::Status=/dev/null --option Debug::NoLocking=1 "$@"
}
apt_for_arm update
apt_for_arm install --download-only --no-install-recommends python3 libpython3-dev libstdc++6 libgomp1
for package in "$folder"/apt/archives/*.deb; do dpkg-deb --extract "$package" "$folder/root"; done

version=$(readlink "$folder/root/usr/bin/python3")
dependencies=$(python -c 'import tomllib as t; print(*t.load(open("pyproject.toml", "rb"))["project"]["dependencies"])')
pip install --quiet --no-compile --upgrade --target "$folder/packages" --only-binary :all: \
  --python-version "${version#python}" --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
  --platform manylinux_2_25_aarch64 --platform manylinux_2_18_aarch64 --platform manylinux2014_aarch64 \
  $dependencies torchvision hypothesis pytest pybind11 setuptools

# qemu looks here first. torch crashes on the x86 machine's own description.
mkdir -p "$folder/root/proc"
for core in $(seq 0 $(($(nproc --all) - 1))); do
  printf 'processor\t: %d\nFeatures\t: fp asimd\nCPU implementer\t: 0x41\nCPU architecture: 8\n' "$core"
  printf 'CPU variant\t: 0x0\nCPU part\t: 0xd0c\nCPU revision\t: 0\n\n'
done > "$folder/root/proc/cpuinfo"
