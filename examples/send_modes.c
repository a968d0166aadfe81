/* Rank 0 sends 1,000 integers to rank 1 in each of MPI's four send modes.
 *
 *     mpicc -o send_modes examples/send_modes.c
 *     pyrun -np 2 ./send_modes
 */
#include <mpi.h>
#include <stdio.h>

#define COUNT 1000
#define MODES 4

typedef int Send(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static const struct {
    const char *name;
    Send *send;
} modes[MODES] = {
    {"Isend", MPI_Isend}, {"Ibsend", MPI_Ibsend}, {"Irsend", MPI_Irsend}, {"Issend", MPI_Issend},
};

static void require(int condition, const char *complaint)
{
    if (!condition) {
        fprintf(stderr, "send_modes: %s\n", complaint);
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
}

static void check(const int *data, const MPI_Status *status, int tag)
{
    int count;
    MPI_Get_count(status, MPI_INT, &count);
    require(count == COUNT, "wrong count");
    require(status->MPI_SOURCE == 0, "wrong source");
    require(status->MPI_TAG == tag, "wrong tag");
    for (int i = 0; i < COUNT; i++)
        require(data[i] == tag * COUNT + i, "wrong data");
}

static void exchange(int rank, int mode)
{
    int data[COUNT] = {0}, tag = mode + 1;
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Status status;

    if (rank == 1)
        MPI_Irecv(data, COUNT, MPI_INT, MPI_ANY_SOURCE, MPI_ANY_TAG, MPI_COMM_WORLD, &request);
    /* A ready send may only start once its receive is posted. */
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        for (int i = 0; i < COUNT; i++)
            data[i] = tag * COUNT + i;
        modes[mode].send(data, COUNT, MPI_INT, 1, tag, MPI_COMM_WORLD, &request);
    }
    MPI_Wait(&request, &status);
    if (rank == 1) {
        check(data, &status, tag);
        printf("%s: %d integers arrived intact\n", modes[mode].name, COUNT);
    }
}

int main(int argc, char **argv)
{
    static char buffer[COUNT * sizeof(int) + MPI_BSEND_OVERHEAD]; /* For the buffered send. */
    int rank, size;

    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    require(size >= 2, "this needs at least 2 ranks");
    if (rank == 1)
        printf("A world of %d ranks\n", size);
    MPI_Buffer_attach(buffer, sizeof buffer);
    for (int mode = 0; mode < MODES; mode++)
        exchange(rank, mode);
    MPI_Finalize();
    return 0;
}
