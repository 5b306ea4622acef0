# Running pods have the old library mapped, so it is replaced by a rename and never written to.
set -- $LIBRARY
if [ "$#" != 1 ] || [ ! -f "$1" ]; then
    echo "hami.library: $LIBRARY must match exactly one file in this image" >&2
    exit 1
fi
cp "$1" "$DIRECTORY/.libvgpu.so"
echo "$DIRECTORY/libvgpu.so" >"$DIRECTORY/.ld.so.preload"
# The library comes last, because the agent allocates once it is there.
for file in ld.so.preload libvgpu.so; do
    chmod 644 "$DIRECTORY/.$file"
    mv -f "$DIRECTORY/.$file" "$DIRECTORY/$file"
done
