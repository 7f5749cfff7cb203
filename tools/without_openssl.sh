#!/usr/bin/env bash
# Usage: without_openssl.sh ENVIRONMENT FOLDER
# Copies libzip into FOLDER without its need for OpenSSL, which would take the place of a program's own. Its random
# bytes now come from the system. Its other calls to OpenSSL serve passwords, which Lacuna never gives, and now fail.
set -euo pipefail
cd "$2"

echo 'OPENSSL_3.0.0 { lacuna_*; };' >versions
"${CC:-cc}" -x c - -shared -fPIC -o libno_cipher.so -Wl,-soname,libno_cipher.so,--version-script=versions <<'END'
#include <sys/random.h>
int lacuna_random_bytes(void* to, int count) { return getrandom(to, count, 0) == count; }
int lacuna_no_cipher(void) { return 0; }
END

install -m 755 "$1/lib/libzip.so.5" .
nm -Du libzip.so.5 | awk -F '[ @]+' '/@OPENSSL/ { print $3, $3 == "RAND_bytes" ? "lacuna_random_bytes" : "lacuna_no_cipher" }' >renamed
"$1/bin/patchelf" --rename-dynamic-symbols renamed libzip.so.5
"$1/bin/patchelf" --replace-needed libcrypto.so.3 libno_cipher.so libzip.so.5
rm renamed versions
