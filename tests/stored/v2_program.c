/* Uses the names that release 0.2.0 added to the C API, for an export named `net` that trains its
   last layer. It must keep compiling. */
#include <string.h>

#include "net.h"

static float arena[NET_ARENA_BYTES / 4], input[NET_INPUT_COUNT], output[NET_OUTPUT_COUNT];
static float features[NET_FEATURES_BYTES / 4];
static unsigned char slots[2][NET_SLOT_BYTES(4096)];

static int read_page(void *context, int slot, uint32_t offset, void *page) {
    memcpy(page, slots[slot] + offset, NET_PAGE_BYTES);
    return context != NULL;
}

static int write_page(void *context, int slot, uint32_t offset, const void *page) {
    memcpy(slots[slot] + offset, page, NET_PAGE_BYTES);
    return context != NULL;
}

static int erase_slot(void *context, int slot) {
    memset(slots[slot], 0xff, sizeof slots[slot]);
    return context != NULL;
}

static int count_calls(void *context, int can_cancel) {
    *(int *)context += 1 + can_cancel;
    return 0;
}

#define EXPECT(condition) if (!(condition)) return __LINE__

int main(void) {
    const net_flash flash = {read_page, write_page, erase_slot, NULL};
    const net_status statuses[] = {NET_SLOTS_OVERLAP, NET_CANCELLED, NET_NO_TRIAL,
        NET_NEEDS_RESTORE, NET_SATURATED, NET_NOT_LOADED};
    float whole, stored;
    int calls = 0;
    for (int i = 0; i < 6; i++) EXPECT((int)statuses[i] == 11 + i);
    EXPECT(!net_init(arena, net_weights) && !net_set_hook(arena, count_calls, &calls));
    EXPECT(net_input_buffer(arena) && !net_loss(arena, input, 1, &whole) && calls);
    EXPECT(!net_features(arena, input, features) && net_features_tag(arena));
    EXPECT(!net_loss_features(arena, features, 1, &stored));
    EXPECT(stored - whole < 1e-5f && whole - stored < 1e-5f);
    EXPECT(!net_erase(arena, &flash) && !net_save(arena, &flash));
    EXPECT(!net_add_features(arena, features, 1, &stored) && !net_update(arena));
    EXPECT(!net_save_as(arena, &flash, NET_ON_TRIAL | NET_WITHOUT_MOMENTS));
    EXPECT(!net_load_trial(arena, &flash) && net_step(arena) == 0);
    EXPECT(!net_roll_back(arena, &flash));
    EXPECT(net_load_trial(arena, &flash) == NET_NO_TRIAL && !net_confirm(arena, &flash));
    return net_predict_features(arena, features, output);
}
