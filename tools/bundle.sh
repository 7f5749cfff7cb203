#!/usr/bin/env bash
# Usage: ./bazelw run --config=cuda //:bundle -- FILE.tar.xz
# Packs the tests, the benchmarks and the examples with their libraries, for a GPU host that has no Bazel.
# Any other suffix gives gzip, which is quicker and a third larger.
set -euo pipefail

if [[ $# != 1 ]]; then
  echo "Usage: ./bazelw run --config=cuda //:bundle -- FILE.tar.xz" >&2
  exit 2
fi
archive=$(cd "$BUILD_WORKING_DIRECTORY" && realpath -m -- "$1")
staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
bundle=$staging/lacuna-bundle

mkdir -p "$bundle/bin" "$bundle/lib" "$(dirname "$archive")"
cp -L ../lacuna_env/lib/*.so* liblacuna.so "$bundle/lib"
cp -Lf ../lacuna_sentencepiece/lib/* "$bundle/lib"
cp benchmarks/*.py "$bundle"
for program in tests/all_tests benchmarks/{benchmarks,models/models,ops/ops} examples/{char_lm,finetune_gpt2,graph_attention,llama,long_context,pretrain,protein_contacts,stereo_matching}; do
  name=$(basename "$program")
  cp "$program.bundled" "$bundle/bin/$name"
  cat >"$bundle/$name" <<EOF
#!/bin/sh
here=\$(dirname "\$(readlink -f "\$0")")
LD_LIBRARY_PATH=\$here/lib\${LD_LIBRARY_PATH:+:\$LD_LIBRARY_PATH} exec "\$here/bin/$name" "\$@"
EOF
  chmod +x "$bundle/$name"
done
chmod -R u+w "$bundle"
find "$bundle/bin" "$bundle/lib" -type f -exec strip --strip-unneeded {} +
compress=(gzip)
if [[ $archive == *.xz ]]; then compress=(xz -T0 -3); fi
tar -C "$staging" -c lacuna-bundle | "${compress[@]}" >"$archive"
echo "Wrote $archive"
