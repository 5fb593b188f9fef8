/* The loops of the depthwise convolution, wherever its filter comes from. */
#ifndef CIRCLET_DEPTHWISE_H
#define CIRCLET_DEPTHWISE_H

#include "epilogue.h"
#include "window.h"

#if LANES == 1
#include "depthwise_one_lane.h"
#elif defined(HELIUM)
#include "depthwise_helium.h"
#else
#include "depthwise_vectors.h"
#endif

#endif
