/* Cuts the power at every write and erase of every checkpoint function, on a strict mock of flash.
 *
 * Usage: power_cuts SECTOR_BYTES ERASED CUTS, with an export named `net`. ERASED is what erased
 * flash reads as: ones, zeros, noise or fault. With CUTS of 2, every recovery is cut as well. */
#include <setjmp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "net.h"

#define UNIT NET_PAGE_BYTES
#define CHIP_BYTES 8192

enum { SAVE, SAVE_WEIGHTS, TRY, CONFIRM, ROLL_BACK, ERASE, ACTIONS };
enum { NOTHING_SHOWS, HALF_DONE, READS_FAIL, ALL_DONE, TEARS };
enum { FRESH, USED, FAULTY };

typedef struct {
    unsigned char bytes[CHIP_BYTES], units[CHIP_BYTES / UNIT];
} chip;

/* The numbers of the states that load and load_trial give; 0 for none. */
typedef struct {
    int confirmed, trial;
} outcome;

static chip memory;
static const char *erased;
static uint32_t sector, slot_bytes;
static long changes_left, cuts;
static int tear, states;
static jmp_buf power_lost;
static float arena[NET_ARENA_BYTES / 4];

#define EXPECT(condition)                                                                          \
    do {                                                                                           \
        if (!(condition)) exit(printf("broken at line %d: %s\n", __LINE__, #condition) > 0);       \
    } while (0)

static uint32_t address_of(int slot, uint32_t offset) {
    EXPECT((slot == 0 || slot == 1) && offset % UNIT == 0);
    EXPECT(offset + UNIT <= NET_CHECKPOINT_BYTES);
    return (uint32_t)slot * slot_bytes + offset;
}

static int read_unit(void *context, int slot, uint32_t offset, void *page) {
    const uint32_t at = address_of(slot, offset);
    const int state = memory.units[at / UNIT];
    if (context || state == FAULTY || (state == FRESH && !strcmp(erased, "fault"))) {
        memset(page, 0x5a, UNIT);
        return -1;
    }
    memcpy(page, memory.bytes + at, UNIT);
    return 0;
}

/* A unit that a cut has touched must be erased again, however it reads. */
static void change(uint32_t at, uint32_t size, const unsigned char *bytes, int state) {
    const int is_cut = --changes_left == 0;
    unsigned char *units = memory.units + at / UNIT;
    uint32_t done = size;
    if (is_cut && tear != ALL_DONE) {
        done = tear == NOTHING_SHOWS ? 0 : size / 2;
        state = tear == READS_FAIL || memchr(units, FAULTY, size / UNIT) ? FAULTY : USED;
    }
    memcpy(memory.bytes + at, bytes, done);
    memset(units, state, size / UNIT);
    if (is_cut) longjmp(power_lost, 1);
}

static int write_unit(void *context, int slot, uint32_t offset, const void *page) {
    const uint32_t at = address_of(slot, offset);
    EXPECT(memory.units[at / UNIT] == FRESH);
    EXPECT(offset == 0 || memory.units[at / UNIT - 1] == USED);
    change(at, UNIT, page, USED);
    return context != NULL;
}

/* Slot 1 loses its header last, and slot 0 first. */
static int erase_sectors(void *context, int slot) {
    static unsigned char blank[CHIP_BYTES];
    for (uint32_t i = 0; i < sector; i++) {
        blank[i] = !strcmp(erased, "noise") ? (unsigned char)rand() : erased[0] == 'z' ? 0 : 0xff;
    }
    for (uint32_t done = 0; done < slot_bytes; done += sector) {
        change(slot ? 2 * slot_bytes - sector - done : done, sector, blank, FRESH);
    }
    return context != NULL;
}

static const net_flash flash = {read_unit, write_unit, erase_sectors, NULL};

/* A state's number shows in all its values. An odd one is saved without moments. */
static float value_of(int state, int part, int tensor, size_t i) {
    return (float)(state % 50000 * 256 + 64 * part + 16 * tensor + (int)i);
}

static void learn(int state) {
    for (int part = 0; part <= NET_MOMENTS; part++) {
        for (int tensor = 0; tensor < NET_TENSORS; tensor++) {
            for (size_t i = 0; i < net_tensor_size(tensor); i++) {
                const float value = value_of(state, part, tensor, i);
                EXPECT(!net_write(arena, part, tensor, i, 1, &value));
            }
        }
    }
    EXPECT(!net_set_step(arena, (uint32_t)state));
}

/* The number of the state that the arena holds, wholly. The first weights are small. */
static int held(void) {
    float value;
    int state;
    EXPECT(!net_read(arena, NET_WEIGHT, 0, 0, 1, &value));
    state = (int)(value / 256);
    for (int part = 0; part <= NET_MOMENTS; part++) {
        for (int tensor = 0; tensor < NET_TENSORS; tensor++) {
            for (size_t i = 0; i < net_tensor_size(tensor); i++) {
                const int is_zero = part && (state % 2 || !state);
                EXPECT(!net_read(arena, part, tensor, i, 1, &value));
                if (!part && !state) EXPECT(value < 16);
                if (part || state)
                    EXPECT(value == (is_zero ? 0 : value_of(state, part, tensor, i)));
            }
        }
    }
    EXPECT(net_step(arena) == (uint32_t)(state % 2 ? 0 : state));
    return state;
}

/* Leaves the arena as a program would find it after a reset and a load. */
static outcome restart(void) {
    outcome found;
    net_status status;
    EXPECT(!net_init(arena, net_weights));
    status = net_load_trial(arena, &flash);
    found.trial = held();
    EXPECT(status == (found.trial ? NET_OK : NET_NO_TRIAL));
    EXPECT(!net_init(arena, net_weights));
    status = net_load(arena, &flash);
    found.confirmed = held();
    EXPECT(status == (found.confirmed ? NET_OK : NET_NO_CHECKPOINT));
    return found;
}

static outcome wanted(int action, outcome old) {
    outcome next = {old.confirmed, 0};
    states = states % 40000 + 2;
    if (action == SAVE || action == SAVE_WEIGHTS) next.confirmed = states + (action != SAVE);
    if (action == TRY) next.trial = states + states / 2 % 2;
    if (action == CONFIRM && old.trial) next.confirmed = old.trial;
    if (action == ERASE) next.confirmed = 0;
    return next;
}

static void act(int action, outcome old, outcome next) {
    const int saved = action == TRY ? next.trial : next.confirmed;
    if (action <= TRY) {
        const unsigned options = saved % 2 ? NET_WITHOUT_MOMENTS : 0;
        learn(saved);
        EXPECT(!net_save_as(arena, &flash, options | (action == TRY ? NET_ON_TRIAL : 0)));
    } else if (action == CONFIRM) {
        if (old.trial) EXPECT(net_confirm(arena, &flash) == NET_NO_TRIAL); /* it is not loaded */
        if (old.trial) EXPECT(!net_load_trial(arena, &flash));
        EXPECT(net_confirm(arena, &flash) == (next.confirmed ? NET_OK : NET_NO_TRIAL));
    } else {
        learn(2);
        EXPECT(!(action == ERASE ? net_erase : net_roll_back)(arena, &flash));
        EXPECT(held() == next.confirmed);
    }
}

/* Returns whether the power failed, which it does in that change of the flash. */
static int is_cut_in(long change_number, int action, outcome old, outcome next) {
    changes_left = change_number;
    if (setjmp(power_lost)) return 1;
    act(action, old, next);
    return 0;
}

static outcome without_cut(int action) {
    const outcome old = restart(), next = wanted(action, old);
    outcome found;
    is_cut_in(-1, action, old, next);
    found = restart();
    EXPECT(found.confirmed == next.confirmed && found.trial == next.trial);
    return found;
}

/* The last cut has one kind of tear at each place, and the others have every kind. */
static void cut_everywhere(int depth, int is_first) {
    const chip start = memory;
    for (int action = 0; action < ACTIONS; action++) {
        for (long attempt = 0;; attempt++) {
            outcome old, next, found;
            memory = start;
            old = restart();
            next = wanted(action, old);
            tear = (int)((is_first ? attempt : cuts) % TEARS);
            if (!is_cut_in(1 + attempt / (is_first ? TEARS : 1), action, old, next)) break;
            cuts++;
            found = restart();
            EXPECT(found.confirmed == old.confirmed || found.confirmed == next.confirmed);
            EXPECT(!found.trial || found.trial == old.trial || found.trial == next.trial);
            if (found.confirmed != old.confirmed) EXPECT(!found.trial);
            if (depth > 1) cut_everywhere(depth - 1, 0);
            without_cut((int)(cuts % ACTIONS));
        }
        memory = start;
        without_cut(action);
    }
}

int main(int argc, char **argv) {
    static const char *const histories[] = {"", "s", "ss", "sss", "t", "tt", "st", "sst", "ts"};
    EXPECT(argc == 4);
    sector = (uint32_t)atoi(argv[1]);
    erased = argv[2];
    slot_bytes = NET_SLOT_BYTES(sector);
    EXPECT(sector % UNIT == 0 && 2 * slot_bytes <= CHIP_BYTES);
    for (size_t i = 0; i < sizeof histories / sizeof *histories; i++) {
        changes_left = -1;
        erase_sectors(NULL, 0);
        erase_sectors(NULL, 1);
        for (const char *each = histories[i]; *each; each++) without_cut(*each == 's' ? SAVE : TRY);
        cut_everywhere(atoi(argv[3]), 1);
    }
    printf("cuts: %ld\n", cuts);
    return 0;
}
