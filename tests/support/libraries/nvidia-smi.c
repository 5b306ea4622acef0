// Linked against NVML by its SONAME. It prints the driver's version and the GPUs that it can open.
#include <fcntl.h>
#include <stdio.h>

int nvmlSystemGetDriverVersion(char *out, unsigned size);

int main(void)
{
	char text[80];

	if (nvmlSystemGetDriverVersion(text, sizeof(text)))
		return 1;
	printf("driver=%s\n", text);
	for (int minor = 0; minor < 8; minor++) {
		snprintf(text, sizeof(text), "/dev/nvidia%d", minor);
		if (open(text, O_RDWR) >= 0)
			printf("gpu=%s\n", text);
	}
	return 0;
}
