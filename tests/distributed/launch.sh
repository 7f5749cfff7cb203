# shellcheck shell=bash
# For tests that start ranks. They talk through shared memory, on this machine alone.
export OMP_NUM_THREADS=1 OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader NCCL_SOCKET_IFNAME=lo HOME=$TEST_TMPDIR
mpirun=$(readlink -f ../lacuna_mpi/mpirun)

ranks() { "$mpirun" --allow-run-as-root --oversubscribe --bind-to none -n "$@"; }
