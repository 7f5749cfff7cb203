#!/usr/bin/env bash
# Usage: without_openssl.sh ENVIRONMENT FOLDER
# Copies libzip into FOLDER without its need for OpenSSL, which would take the place of a program's own. libzip calls
# OpenSSL only to use a password or to name a temporary file, and Lacuna asks for neither. Each call now fails.
set -euo pipefail
cd "$2"

install -m 755 "$1/lib/libzip.so.5" .
echo 'OPENSSL_3.0.0 { lacuna_no_cipher; };' >versions
echo 'int lacuna_no_cipher(void) { return 0; }' |
  "${CC:-cc}" -x c - -shared -fPIC -o libno_cipher.so -Wl,-soname,libno_cipher.so,--version-script=versions
nm -Du libzip.so.5 | sed -n 's/.* \(.*\)@OPENSSL.*/\1 lacuna_no_cipher/p' >renamed
"$1/bin/patchelf" --rename-dynamic-symbols renamed libzip.so.5
"$1/bin/patchelf" --replace-needed libcrypto.so.3 libno_cipher.so libzip.so.5
rm renamed versions
