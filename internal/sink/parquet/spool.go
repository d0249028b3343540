package parquet

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"time"

	"github.com/klauspost/compress/s2"
	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go"
	parquetzstd "github.com/parquet-go/parquet-go/compress/zstd"
)

const (
	// A block is the compressed rows of one write, behind their length in this many bytes.
	lengthBytes = 4
	// rowGroupBytes is how much of a spool's rows a row group gets. It stays in memory, compressed, until it is whole.
	rowGroupBytes = 64 << 20
	// A page is what is compressed of a column at a time. The pages of all columns
	// together take allPagesBytes or less, as far as leastPageBytes allows.
	leastPageBytes = 16 << 10
	mostPageBytes  = 1 << 20
	allPagesBytes  = 16 << 20
	// rowsAtATime is how many are handed to the writer together.
	rowsAtATime = 256
)

// A codec is the library's, but also shortens text without repeats, such as IDs and hashes.
type codec struct{ *parquetzstd.Codec }

// The only errors are those of bad options.
var compressor, _ = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithEncoderConcurrency(2),
	zstd.WithAllLitEntropyCompression(true), zstd.WithEncoderCRC(false), zstd.WithZeroFrames(true))

func (codec) Encode(dst, src []byte) ([]byte, error) { return compressor.EncodeAll(src, dst[:0]), nil }

// A spool is the rows of one file, on the worker's disk. It has no name there, so it goes with its process.
type spool struct {
	place
	// name is the file's. It is fixed, so that storing it twice gives one file.
	name string
	file *os.File
	// size counts the bytes of the whole blocks. Whatever a failed write left behind them is overwritten.
	size int64
}

func newSpool(at place) (*spool, error) {
	file, err := os.CreateTemp("", "tideline-parquet-")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(file.Name()); err != nil {
		return nil, errors.Join(err, file.Close())
	}
	date := time.Unix(at.day*secondsADay, 0).UTC().Format(time.DateOnly)
	name := fmt.Sprintf("%s/date=%s/%s-%s.parquet",
		directoryOf(at.form.table), date, time.Now().UTC().Format("20060102T150405Z"), rand.Text())
	return &spool{place: at, name: name, file: file}, nil
}

func blockOf(rows []byte) []byte {
	block := make([]byte, lengthBytes+s2.MaxEncodedLen(len(rows)))
	n := len(s2.Encode(block[lengthBytes:], rows))
	binary.LittleEndian.PutUint32(block, uint32(n))
	return block[:lengthBytes+n]
}

func (s *spool) add(block []byte) error {
	if _, err := s.file.WriteAt(block, s.size); err != nil {
		return err
	}
	s.size += int64(len(block))
	return nil
}

// writeFile writes the rows as Parquet.
func (s *spool) writeFile(ctx context.Context, to io.Writer) error {
	pageBytes := min(allPagesBytes, int(s.size)) / len(s.form.cells)
	file := parquet.NewWriter(to, s.form.schema, parquet.Compression(codec{new(parquetzstd.Codec)}),
		parquet.PageBufferSize(min(max(pageBytes, leastPageBytes), mostPageBytes)), parquet.DataPageVersion(1))
	blocks := bufio.NewReader(io.NewSectionReader(s.file, 0, s.size))
	var block, encoded []byte
	rows := make([]parquet.Row, rowsAtATime)
	for grouped := 0; ctx.Err() == nil; {
		var length uint32
		err := binary.Read(blocks, binary.LittleEndian, &length)
		if errors.Is(err, io.EOF) {
			return file.Close()
		} else if err != nil {
			return err
		}
		block = slices.Grow(block[:0], int(length))[:length]
		if _, err := io.ReadFull(blocks, block); err != nil {
			return err
		}
		if encoded, err = s2.Decode(encoded[:cap(encoded)], block); err != nil {
			return err
		}
		if err := s.form.writeRows(file, encoded, rows); err != nil {
			return err
		}
		if grouped += len(encoded); grouped >= rowGroupBytes {
			grouped = 0
			if err := file.Flush(); err != nil {
				return err
			}
		}
	}
	return ctx.Err()
}

// writeRows writes a block's rows. scratch is reused.
func (f *form) writeRows(file parquet.RowWriter, encoded []byte, scratch []parquet.Row) error {
	d := decoder{rest: encoded}
	for len(d.rest) > 0 {
		n := 0
		for ; n < len(scratch) && len(d.rest) > 0; n++ {
			scratch[n] = d.appendRow(scratch[n][:0], f)
		}
		if d.err != nil {
			return d.err
		}
		if _, err := file.WriteRows(scratch[:n]); err != nil {
			return err
		}
	}
	return nil
}
