package(default_visibility = ["//visibility:public"])

exports_files(["nvcc"])

cc_library(
    name = "runtime",
    hdrs = glob([
        "include/*.h*",
        "include/crt/*",
        "include/nv/**",
        "include/nvtx3/**",
    ]),
    includes = ["include"],
    linkopts = [
        "-L%{root}/lib64",
        "-Wl,-rpath,%{root}/lib64",
        "-lcudart_static",
        "-lcublas",
        "-lcublasLt",
        "-lcusparse",
        "-lnvJitLink",
        "-lnvrtc",
        "-ldl",
        "-lrt",
    ],
)
