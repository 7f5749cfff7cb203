package(default_visibility = ["//visibility:public"])

# The library is linked where it lies, since it finds its own dependencies and plug-ins from there.
cc_library(
    name = "mpi",
    hdrs = glob(["include/*.h"]),
    defines = ['LACUNA_MPIRUN=\\"%{root}/bin/mpirun\\"'],
    includes = ["include"],
    linkopts = [
        "%{root}/lib/libmpi.so",
        "-Wl,-rpath,%{root}/lib",
    ],
)

exports_files(["mpirun"])
