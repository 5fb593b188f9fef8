/* Uses every name of the generated C API, for an export named `net`. It must keep compiling. */
#include <string.h>

#include "net.h"

static float arena[NET_ARENA_BYTES / 4], input[NET_INPUT_COUNT], output[NET_OUTPUT_COUNT];
static unsigned char slots[2][NET_CHECKPOINT_BYTES];

static int read_page(void *context, int slot, uint32_t offset, void *page) {
    memcpy(page, slots[slot] + offset, NET_PAGE_BYTES);
    return context != NULL;
}

static int write_page(void *context, int slot, uint32_t offset, const void *page) {
    memcpy(slots[slot] + offset, page, NET_PAGE_BYTES);
    return context != NULL;
}

static int erase_slot(void *context, int slot) {
    memset(slots[slot], 0xff, NET_CHECKPOINT_BYTES);
    return context != NULL;
}

#define EXPECT(condition) if (!(condition)) return __LINE__

int main(void) {
    const net_flash flash = {read_page, write_page, erase_slot, NULL};
    const net_status statuses[] = {NET_OK, NET_BAD_ARGUMENT, NET_BAD_WEIGHTS, NET_BAD_INPUT,
        NET_BAD_TARGET, NET_BAD_LOSS, NET_BAD_GRADIENT, NET_EMPTY_BATCH, NET_NO_CHECKPOINT,
        NET_OTHER_MODEL, NET_FLASH_ERROR};
    float loss, value;
    for (int i = 0; i < 11; i++) EXPECT((int)statuses[i] == i);
    EXPECT(NET_ALIGNMENT && NET_WEIGHTS_BYTES && NET_BATCH_SIZE && NET_LABEL_COUNT);
    EXPECT(NET_SAMPLES_PER_CALL == 1 && NET_MOMENTS == 2);
    EXPECT(!net_init(arena, net_weights) && !net_set_learning_rate(arena, 0.01f));
#if NET_FUSED_UPDATE
    EXPECT(!net_train(arena, input, 1, &loss));
#else
    EXPECT(!net_add_sample(arena, input, 1, &loss) && !net_update(arena));
#endif
    EXPECT(!net_save(arena, &flash) && !net_reset_weights(arena) && !net_load(arena, &flash));
    EXPECT(net_step(arena) == 1 && !net_set_step(arena, 2) && net_fingerprint(arena));
    EXPECT(net_tensor_name(NET_TENSORS - 1) && net_tensor_size(0));
    EXPECT(!net_read(arena, NET_SECOND_MOMENT, 0, 0, 1, &value));
    EXPECT(!net_write(arena, NET_FIRST_MOMENT, 0, 0, 1, &value));
    EXPECT(!net_write(arena, NET_WEIGHT, 0, 0, 1, &value));
    EXPECT(!net_reset_gradients(arena) && !net_reset_optimizer(arena));
    return net_predict(arena, input, output);
}
