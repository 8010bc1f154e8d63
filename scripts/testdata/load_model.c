/* Loads a model to the host device with an installed libgpumem, and adds up its bytes. */
#include <gpumem.h>
#include <stdio.h>
#include <stdlib.h>

static void check(gpumem_status status) {
    if (status == GPUMEM_OK) return;
    fprintf(stderr, "%s\n", gpumem_last_error());
    exit(1);
}

int main(int argc, char **argv) {
    gpumem_device device;
    gpumem_pool pool;
    gpumem_model model;
    gpumem_model_info info = {.struct_size = sizeof info};
    unsigned long sum = 0;
    if (argc != 2 || gpumem_abi_version() != GPUMEM_ABI_MAJOR * 1000 + GPUMEM_ABI_MINOR) return 2;
    check(gpumem_device_open("host", &device));
    check(gpumem_pool_create(device, NULL, &pool));
    check(gpumem_model_open(argv[1], NULL, &model));
    check(gpumem_model_describe(model, &info));
    for (size_t index = 0; index < info.tensors; index++) {
        gpumem_tensor_info tensor = {.struct_size = sizeof tensor};
        void *bytes;
        check(gpumem_model_tensor(model, index, &tensor));
        check(gpumem_model_load(model, pool, &index, 1, &bytes));
        for (size_t i = 0; i < tensor.size; i++) sum += ((unsigned char *)bytes)[i];
        check(gpumem_free(bytes));
    }
    check(gpumem_model_close(model));
    check(gpumem_pool_close(pool));
    printf("%zu tensors, whose bytes add up to %lu\n", info.tensors, sum);
    return 0;
}
