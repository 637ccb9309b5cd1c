"""The log-mel front end against librosa, and the windows and batches cut from its output."""

import librosa
import numpy as np
import pytest
import soundfile
import torch
from conftest import sound
from hypothesis import given, settings
from hypothesis import strategies as st

import data

quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
lengths = st.lists(st.integers(1, 60), min_size=1, max_size=8)


def reference(samples):
    mel = librosa.feature.melspectrogram(
        y=samples, sr=44100, n_fft=2048, hop_length=1024, window="hamming", center=True, pad_mode="reflect",
        power=1, n_mels=64, htk=True, norm="slaney",
    )  # fmt: skip
    return np.log(mel).T


def numbered(lengths, frames):
    """Recordings whose rows hold their own row number."""
    return data.Split.of(torch.arange(float(sum(lengths)))[:, None], torch.tensor(lengths)).tagged(frames=frames)


def test_log_mel_matches_librosa():
    samples = sound(1, 0, seconds=10)
    ours = data.log_mel([samples])
    assert (ours.shape, ours.dtype) == ((431, 64), np.float16)
    np.testing.assert_allclose(ours, reference(samples), rtol=6e-4, atol=1e-4)  # float16 rounds by 1 in 2,048


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 48000, 96000])
def test_other_rates_match_librosa_on_the_resampled_signal(rate, tmp_path):
    # The noise covers the tone's side lobes, whose level depends on where the FFT's bins fall.
    samples = sound(1, 0, seconds=1, rate=rate) + 0.2 * np.random.default_rng(0).standard_normal(rate)
    soundfile.write(tmp_path / "clip.wav", samples, rate, "FLOAT")
    ours = data.read_file(tmp_path / "clip.wav", "audio")
    theirs = reference(librosa.resample(samples, orig_sr=rate, target_sr=44100))
    edges = librosa.mel_frequencies(66, fmax=22050, htk=True)
    passed = edges[2:] < 0.9 * min(rate, 44100) / 2  # a real resampler rolls off below the limit
    assert ours.shape == theirs.shape
    # Unless the rates divide, the FFT's bins and the frames fall in slightly other places. That changes
    # the noise in each frame by a few percent, but not a band's level.
    difference = (ours - theirs)[:, passed]
    assert np.abs(difference).mean() < (0.02 if rate == 22050 else 0.08)
    assert np.abs(difference.mean(0)).max() < 0.08
    assert (ours[:, edges[:-2] > rate / 2] == np.float16(np.log(data.LOG_FLOOR))).all()


@quick
@given(st.lists(st.integers(2048, 6000), max_size=4), st.integers(1, 3000))
def test_blocks_give_the_same_as_one_piece(sizes, last):
    samples = np.random.default_rng(0).standard_normal(sum(sizes) + last)
    whole = data.log_mel([samples])
    assert len(whole) == len(samples) // 1024 + 1
    np.testing.assert_array_equal(data.log_mel(np.split(samples, np.cumsum(sizes, dtype=int))), whole)


def test_a_long_file_is_read_whole(tmp_path):
    samples = sound(0, 0, seconds=12)
    soundfile.write(tmp_path / "long.wav", samples, 44100, "FLOAT")
    np.testing.assert_array_equal(data.read_file(tmp_path / "long.wav", "audio"), data.log_mel([samples]))


def test_the_floor_holds_silence_and_lies_under_a_quiet_microphone():
    assert np.unique(data.log_mel([np.zeros(5000)])).tolist() == pytest.approx([np.log(1e-5)], abs=0.01)
    assert data.log_mel([1e-4 * np.random.default_rng(0).standard_normal(44100)]).min() > np.log(1e-5) + 0.1


@quick
@given(lengths, st.integers(1, 20))
def test_windows_cover_each_recording_whole_and_nothing_else(lengths, frames):
    split, seen, count = numbered(lengths, frames), [set() for _ in lengths], [0] * len(lengths)
    for batch, owners in split:
        assert batch.shape[1] == frames
        for window, owner in zip(batch, owners.tolist(), strict=True):
            seen[owner] |= set(window.flatten().tolist())
            count[owner] += 1
    assert seen == [set(range(start, start + n)) for start, n in zip(split.starts.tolist(), lengths, strict=True)]
    assert count == [-(-n // frames) for n in lengths]


@quick
@given(lengths, st.integers(1, 20))
def test_a_drawn_window_is_one_stretch_of_the_recording_with_its_label(lengths, frames):
    split = numbered(lengths, frames).tagged(labels=range(len(lengths)))
    for window, n in zip(*data.Sampler(split, torch.device("cpu")).draw(16), strict=True):
        rows = (window.flatten().long() - split.starts[n]).tolist()
        assert 0 <= rows[0] <= max(0, lengths[n] - frames)
        assert rows == [(rows[0] + i) % lengths[n] for i in range(frames)]


def test_training_windows_come_from_anywhere_in_a_long_recording():
    windows, _ = data.Sampler(numbered([30], 10), torch.device("cpu")).draw(500)
    assert set(windows[:, 0, 0].tolist()) == set(range(21))


@quick
@given(st.lists(st.integers(1, 40), min_size=2, max_size=5))
def test_the_held_out_tenth_is_stratified_and_disjoint(counts):
    labels = np.repeat(range(len(counts)), counts)
    rest, held = data.hold_out(data.Split.of(torch.zeros(len(labels))).tagged(labels))
    assert sorted([*rest.starts.tolist(), *held.starts.tolist()]) == list(range(len(labels)))
    for count, n in zip(counts, held.labels.bincount(minlength=len(counts)).tolist(), strict=True):
        assert n == 0 if count < 3 else n >= 1 and abs(n - count / 10) < 1


def test_band_statistics_pool_all_frames():
    rows = torch.randn(40, 64) * 3 + torch.arange(4.0).repeat_interleave(10)[:, None]
    mean, std, _ = data.band_statistics(data.Split.of(rows, torch.full((4,), 10)).tagged(frames=10))
    torch.testing.assert_close((mean, std), (rows.mean(0), rows.std(0, correction=0)))
