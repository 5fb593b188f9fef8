/* Adding up gradients, and the optimizers. */

/* The run-time values of an update. */
typedef struct {
    float learning_rate;
    float step;     /* counted from 1 */
    uint32_t noise; /* the key of this step's random bits */
} circlet_scalars;

typedef enum { CIRCLET_TOTAL_GRADIENTS, CIRCLET_TOTAL_SQUARES } circlet_total_operands;
typedef circlet_total_operands circlet_gather_gradients_operands;

typedef enum {
    CIRCLET_CHECK_SCALARS,
    CIRCLET_CHECK_GRADIENTS,
    CIRCLET_CHECK_FAULT
} circlet_check_operands;
typedef circlet_check_operands circlet_check_gradient_operands;

typedef struct {
    int32_t count, copies, copy_stride;
} circlet_gradients;
typedef circlet_epilogue_operands circlet_accumulate_operands;

/* SGD's first moments are its velocity, or null. */
typedef enum {
    CIRCLET_UPDATE_SCALARS,
    CIRCLET_UPDATE_GRADIENTS,
    CIRCLET_UPDATE_WEIGHTS,
    CIRCLET_UPDATE_FIRST_MOMENTS,
    CIRCLET_UPDATE_SECOND_MOMENTS
} circlet_update_operands;

typedef struct {
    int32_t count;
    float momentum, weight_decay;
} circlet_sgd;
typedef circlet_update_operands circlet_sgd_operands;

/* Rates are 1 - beta, which float32 holds more exactly than beta. */
typedef struct {
    int32_t count;
    float rate1, rate2, weight_decay;
    float epsilon, root_epsilon; /* beside the root of v; inside that of the corrected v */
} circlet_adam;
typedef circlet_update_operands circlet_adam_operands;

#define CIRCLET_CHANNEL_GROUP 32

/* One tensor: [channels, width], or [width, channels] if they lie side by side. */
typedef struct {
    int32_t count, channels, width, side_by_side;
    float rate1, rate2, epsilon;
    float least_size; /* added to each channel's root mean square */
    float centring;   /* the share of a channel's mean step that is taken back */
} circlet_relative_adam;
typedef circlet_update_operands circlet_relative_adam_operands;

/* The limits are two int32: the lowest and the highest code. */
typedef enum {
    CIRCLET_CODES_SCALARS,
    CIRCLET_CODES_GRADIENTS,
    CIRCLET_CODES_WEIGHTS,
    CIRCLET_CODES_SCALES,
    CIRCLET_CODES_LIMITS
} circlet_codes_operands;

/* One int8 tensor. Its weights take the step's noise from the word `first` on. */
typedef struct {
    int32_t count, first;
    float weight_decay;
    circlet_narrow form;
} circlet_sgd_codes;
typedef circlet_codes_operands circlet_sgd_codes_operands;
