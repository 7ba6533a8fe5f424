# The set-up that scripts/run, scripts/test and .ci/run share. Source it in the repository's root.
# shellcheck shell=bash

export SLUICE_BUILD=${SLUICE_BUILD:-build/release}

# Whether a file, a header, a Python module (python:NAME) or a command is there.
has() {
  case $1 in
    /*) [[ -e $1 ]] ;;
    *.h | *.hpp) compgen -G "/usr/include/$1" || compgen -G "/usr/include/*-linux-gnu/$1" ;;
    python:*) python3 -c "import ${1#python:}" ;;
    *) command -v "$1" ;;
  esac &>/dev/null
}

# need PACKAGE=PROOF...: installs each package whose proof is missing.
need() {
  local pair missing=() as_root=()
  for pair; do has "${pair#*=}" || missing+=("${pair%%=*}"); done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  if ! has apt-get || ! has "${as_root[0]:-env}"; then
    echo "Install these Debian packages, or their equivalents, then try again: ${missing[*]}"
    return 1
  fi
  echo "Installing ${missing[*]}"
  "${as_root[@]}" apt-get update -qq || true # one unreachable source need not stop the rest
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}"
}

has_gpu() { nvidia-smi -L &>/dev/null; }

# The compute capabilities of this machine's GPUs from Ampere on, such as 89;90a. Hopper's if there are none.
cuda_architectures() {
  local found
  found=$(nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null |
    awk -F. '/^[0-9]+\.[0-9]$/ && $1 >= 8 { print $1 $2 ($1 == 9 ? "a" : "") }' | sort -un | paste -sd';') || true
  echo "${SLUICE_CUDA_ARCHITECTURES:-${found:-90a}}"
}

# The toolkit's nvcc, unless it is too old for C++20.
installed_nvcc() {
  local nvcc
  for nvcc in /usr/local/cuda/bin/nvcc "$(command -v nvcc)"; do
    [[ $("$nvcc" --version 2>/dev/null) =~ release\ ([0-9]+) ]] && ((BASH_REMATCH[1] >= 12)) && echo "$nvcc" && return
  done
  return 1
}

configure() {
  local nvcc wheels=$PWD/build/nvidia-wheels
  if ! nvcc=$(installed_nvcc) && has_gpu; then
    echo "This machine has a GPU but no CUDA toolkit; getting NVIDIA's compiler"
    python3 -m pip install --quiet --upgrade --no-deps --target "$wheels" -r scripts/cuda-requirements.txt
    ln -sfn lib "$wheels/nvidia/cu13/lib64" # where nvcc looks for the runtime
    nvcc=$wheels/nvidia/cu13/bin/nvcc
  fi
  local cuda=(-DSLUICE_CUDA=OFF)
  [[ -z $nvcc ]] || cuda=(-DSLUICE_CUDA=ON "-DSLUICE_NVCC=$nvcc" "-DSLUICE_CUDA_ARCHITECTURES=$(cuda_architectures)")
  cmake --preset release -B "$SLUICE_BUILD" "${cuda[@]}" "$@"
}

builds_cuda() { grep -q '^SLUICE_CUDA:BOOL=ON' "$SLUICE_BUILD/CMakeCache.txt"; }

# A compiler may take 2 GiB, which Ninja's own choice ignores.
parallel_jobs() {
  awk -v cores="$(nproc)" '/MemAvailable/ { fit = int($2 / 2097152); print fit < 1 ? 1 : fit < cores ? fit : cores }' \
    /proc/meminfo
}

# build TARGET, where `all` includes the tests.
build() (
  mkdir -p "$SLUICE_BUILD"
  exec 9>"$SLUICE_BUILD/.lock"
  flock 9
  need g++=g++ cmake=cmake ninja-build=ninja ccache=ccache ca-certificates=/etc/ssl/certs/ca-certificates.crt \
    libboost-dev=boost/beast.hpp libcli11-dev=CLI/CLI.hpp libcurl4-openssl-dev=curl/curl.h libfmt-dev=fmt/core.h \
    libpcre2-dev=pcre2.h libspdlog-dev=spdlog/spdlog.h libssl-dev=openssl/evp.h libutf8proc-dev=utf8proc.h \
    libyaml-cpp-dev=yaml-cpp/yaml.h nlohmann-json3-dev=nlohmann/json.hpp python3-pip=python:pip \
    libjpeg-dev=jpeglib.h libpng-dev=png.h libwebp-dev=webp/demux.h libedit-dev=histedit.h
  [[ -f $SLUICE_BUILD/build.ninja ]] || configure -DSLUICE_TESTS=OFF
  if ! builds_cuda && has_gpu; then configure; fi # the folder was made where there was no GPU
  if [[ $1 == all ]]; then
    need libgtest-dev=gtest/gtest.h libgmock-dev=gmock/gmock.h
    cmake -B "$SLUICE_BUILD" -S . -DSLUICE_TESTS=ON
  fi
  # ccache takes nvcc's -gencode for -g, and would not share kernels between checkouts.
  export CCACHE_NOHASHDIR=1
  cmake --build "$SLUICE_BUILD" --target "$1" --parallel "${CMAKE_BUILD_PARALLEL_LEVEL:-$(parallel_jobs)}"
)

# Brings .venv up to a requirements file.
python_packages() {
  local installed=.venv/${1//\//-}
  cmp -s "$1" "$installed" && return
  need python3-venv=python:ensurepip
  [[ -x .venv/bin/pip ]] || python3 -m venv .venv
  .venv/bin/pip install --quiet -r "$1"
  cp "$1" "$installed"
}
