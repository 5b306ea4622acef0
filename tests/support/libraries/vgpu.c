// Stands in for HAMi's library: it shows that it was preloaded, and with which limit.
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void announce(void)
{
	printf("limited=%s\n", getenv("CUDA_DEVICE_MEMORY_LIMIT_0"));
}
